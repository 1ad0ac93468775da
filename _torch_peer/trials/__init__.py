"""The kinds of trial that move real bytes between GPUs, and what runs them.

What every kind shares:

    trial          what a kind of trial over pairs fills in
    driver         runs such a trial: survey, helpers, pairs, advice
    survey         what a trial should know about its GPUs before it touches them
    checks         the judge of bytes, and the outcome of a step that failed
    ask            what the evidence and the driver say of pairs, before any trial

The kinds:

    transfers      the transfer test of one pair
      verify       its entry points, which test only what the evidence leaves open
    timing         the measurement of one pair, with timing_worker for the helper's side
      measure      its entry point
    gpu_test       the test of one GPU by itself, with gpu_worker for the helper's side
      gpus         its entry points, which test only what the evidence leaves open
    multicast      whether some GPUs can form a multicast team
    fabric         one GPU's part in the fabric test; group/fabric_test.py takes the turns

To add a kind of trial over pairs, subclass `trial.Trial`: say what it `needs` of each GPU, and
write the `procedure` for one pair. Then pass an instance to `driver.run_trial`. A trial that is not
over the pairs of one host runs its steps in a `helper.session.Session`, as multicast.py does.
"""
