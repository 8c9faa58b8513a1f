"""The journal of requests and raw responses, and the files of a stored run."""
