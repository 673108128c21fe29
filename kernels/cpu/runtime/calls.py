"""The 8-byte words through which Python calls machine code, and through which a caller offers work to its helpers."""

# A *call* is these words, and then the kernel's arguments. Calls that lie end to end are run as one *program*.
#   NEXT_TASK   the first task that no thread has claimed
#   FINISHED    the number of tasks that the kernel has reported done
#   REJECTED    nonzero if an index was out of range; a program's first call gets the FUNCTION of the one that failed
#   FUNCTION    the address of the kernel
#   BOARD       the address of the helpers' board, or 0 to run alone
#   SIZE        the number of words from this call to the next. A FUNCTION of 0 ends the program.
NEXT_TASK, FINISHED, REJECTED, FUNCTION, BOARD, SIZE = range(6)
HEADER_WORDS = 6

# The *board* is shared by a team.
#   SERIAL      odd while helpers may join the call
#   JOINED      the number of helpers inside the call
#   CALL        the address of the call
#   CALLERS     the number of threads that want the helpers; only the first gets them
#   SLEEPERS    the number of helpers that wait for ALARM, which is a POSIX semaphore
SERIAL, JOINED, CALL, CALLERS, SLEEPERS, ALARM = range(6)
BOARD_WORDS = 16
