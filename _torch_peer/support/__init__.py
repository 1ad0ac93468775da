"""Small tools that any part may use. None of them knows about GPUs' links or tests.

arguments     reads the arguments that name devices and timeouts
settings      every environment variable of ours, and the default timeouts
deadline      time limits, and calls that may be abandoned
vendor_calls  which of a vendor's functions a thread is inside
fork          keeps a child from hanging after a fork, or outliving its parent
log           the one logger, and warnings
host          which machine this is
figures       rates and times, to a few significant digits
ranges        lists of numbers, as in "0-3,8"
"""
