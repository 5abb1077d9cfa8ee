"""AUTOMATIC1111's /sdapi/v1, as a translation into the same jobs."""
