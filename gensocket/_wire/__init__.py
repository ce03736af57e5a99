"""The sockets between a server and its peers, and the messages on them."""
