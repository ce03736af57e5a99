"""The scheduler: a pure state machine with no sockets, clocks or tensors.

Invariants, which the tests check over random histories:

1. A slot is never rewritten while a rank may still read it.
2. A job that asks for an exact position gets the batches that follow it, with no gap. Any other
   that waits gets each sample of an epoch once in a pass.
3. If a rank is waiting, then the producer has a task, or a job that is not waiting holds it up.
4. A group holds at most `slots` batches, twice that just after a merge, and as many more as the
   source reads ahead.
"""
