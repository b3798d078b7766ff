"""The fields of the public API's results. At run time each is a plain dict."""
