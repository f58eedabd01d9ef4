"""The HTTP interface: acquires a lease for each request, and proxies the request to the leased replica."""
