/* Prints height * exp(-rate * t) at t = 0, 1, 2, 3.
 *
 * decay args HEIGHT RATE   takes the two numbers as arguments,
 * decay stdin              from standard input,
 * decay file               from input.txt, and writes to output.txt.
 * decay echo WORD...       prints each word on a line.
 * decay signal NUMBER      sends itself that signal.
 * decay hang PATH RATE     starts a child, writes both ids to PATH, and never ends.
 */
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    double height = 0, rate = 0;
    FILE *out = stdout;
    if (!strcmp(argv[1], "echo")) {
        for (int i = 2; i < argc; i++) puts(argv[i]);
        return 0;
    }
    if (!strcmp(argv[1], "signal")) {
        fputs("last words\n", stderr);
        raise(atoi(argv[2]));
    }
    if (!strcmp(argv[1], "hang")) {
        signal(SIGTERM, SIG_IGN);
        pid_t child = fork();
        if (child) {
            fputs("iteration 1\n", stderr);
            out = fopen(argv[2], "w");
            fprintf(out, "%d %d\n", getpid(), child);
            fclose(out);
        }
        sleep(600);
        return 0;
    }
    if (!strcmp(argv[1], "args")) {
        height = atof(argv[2]);
        rate = atof(argv[3]);
    } else if (!strcmp(argv[1], "stdin")) {
        if (scanf("%lf %lf", &height, &rate) != 2) return 2;
    } else {
        FILE *in = fopen("input.txt", "r");
        if (fscanf(in, "{height = %lf, rate = %lf}", &height, &rate) != 2) return 2;
        out = fopen("output.txt", "a");
    }
    if (rate < 0) {
        fputs("rate is negative \xff\n", stderr);
        return 3;
    }
    for (int t = 0; t < 4; t++) fprintf(out, "%.17g\n", height * exp(-rate * t));
    return 0;
}
