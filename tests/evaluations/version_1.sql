-- An archive of version 1. Never regenerate it.
PRAGMA application_id = 1953325889;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE evaluations (id INTEGER PRIMARY KEY, point BLOB NOT NULL, value REAL, status TEXT NOT NULL, seconds REAL, seed INTEGER, message TEXT, derived BLOB, outputs BLOB);
INSERT INTO "evaluations" VALUES(1,X'000000000000F03F00000000000000400000000000000840',NULL,'ok',9.79139999799372162669e-05,NULL,NULL,X'0000000000001440',X'00000000000000400000000000000840');
INSERT INTO "evaluations" VALUES(2,X'000000000000F0BF00000000000000000000000000000000',NULL,'failed',3.23099999377518543042e-05,NULL,'The outputs are not all finite.',X'000000000000F87F',NULL);
CREATE TABLE facts (name TEXT PRIMARY KEY, json TEXT NOT NULL);
INSERT INTO "facts" VALUES('simulates','true');
INSERT INTO "facts" VALUES('noisy','false');
INSERT INTO "facts" VALUES('points','[["a", []], ["w", [2]]]');
INSERT INTO "facts" VALUES('outputs','[["y", [2]]]');
INSERT INTO "facts" VALUES('derived','[["total", []]]');
CREATE INDEX by_point ON evaluations (point);
COMMIT;
