"""Pieces of adaptation. They write a kernel's buffers and import no kernel."""
