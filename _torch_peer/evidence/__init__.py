"""What tests have found, the rules for judging by it, and how it is kept and explained.

rules      what an outcome is, which ones veto, and when a fault ends
request    the terms on which one call wants pairs judged
histories  each pair's outcomes in memory, and the faults that follow from them
overlap    what a fault means for the same hardware under another key
cache      outcomes on disk, and the locks beside them
store      the histories, loaded from the cache and saved to it by a deadline
notices    whether any fault stands on this host, told at almost no cost
known      the faults that stand, for callers that do not test
in_full    the same for callers that judge a node, with why some may be missing
explain    outcomes as verdicts and warnings
advice     what to try about a fault
causes     one wording for the outcomes that have one cause
"""
