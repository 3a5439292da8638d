"""What release 00ea300 offered its users, which later versions must keep.

The tests allow additions and fail on removals. They use Baton from the outside only, so they also
pass on the release itself. The lists in `inputs.py` are written out from the release's source, and
the files in `data/` are the output of `record.py` on the release. Do not record them again to make
a test pass.
"""
