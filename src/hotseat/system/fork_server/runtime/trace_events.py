"""The kinds of event in a trace file, each line of which is a JSON array `[kind, name, value]`."""

LIBRARY_MODULE = "module"
USER_MODULE = "user_module"  # the value is its file, or null
VARIABLE = "variable"  # set by the main process, and not by the import of a library; the value null unsets it
SPAWN = "spawn"  # the value is the generation of the new `multiprocessing` child, from 1
