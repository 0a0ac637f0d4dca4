"""Generated training programs, each of which must give one process's result or an error that names the cause.

`actions` has what users do, `grammar` combines that with times, ranks and settings, `interpreter` runs a
program in one process or as one rank, and `checking` compares the two.
"""
