"""The router, which places each request on a prefill and a decode worker. Loads no torch."""
