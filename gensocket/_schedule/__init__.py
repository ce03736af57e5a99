"""The scheduler: a pure state machine with no sockets, clocks or tensors.

Invariants, which the property tests check over random histories:

1. A slot is never rewritten while a reader may still read it. It is reused once every member
   has passed it, and replaced if it is still lent to a reader that holds no one up.
2. A pass that starts at (epoch, p) ends at (epoch + 1, p), and p is 0 or one of that next
   epoch's cuts. So it holds each sample once.
3. If anyone is waiting, then the producer has a task, or some member that is not waiting holds
   the oldest batch.
4. An own-pace member holds only the slots in its queue, which is bounded. If it is waiting, the
   producer has a task.
"""
