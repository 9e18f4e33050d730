"""The loss, the gradient norm and skipped updates, as the job itself computes them.

`hooks` sees the job's calls and tells the rank's `follower`. That reads each number through `scalars`, at once on the
CPU and later on a GPU, and hands the numbers in their order to `streaks`, which keeps the account on the board.
"""
