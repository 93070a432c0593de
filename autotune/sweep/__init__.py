"""`autotune sweep`: several studies under one budget, and one answer across a folder of studies."""
