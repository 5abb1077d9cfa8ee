"""The OpenAI images API and a page to draw in, in front of one GPU or of Ray Serve. It needs the extra `serve`."""
