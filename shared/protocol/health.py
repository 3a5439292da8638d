"""The default of --hang-timeout, which the supervisor and the workers share."""

# A process that answers nothing, or a step that computes nothing, for so many seconds has hung.
HANG_TIMEOUT = 20.0
