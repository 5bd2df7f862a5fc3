"""One module or link, compiled under settings or an advisor."""
