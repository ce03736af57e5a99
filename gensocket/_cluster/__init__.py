"""One stream across a Ray cluster.

    replicas (actors) ──Ray's object store──▶ one server per machine ──shared memory──▶ trainers
            ▲                                          │
            └── the dispatcher, in the command ◀───────┘  "these samples of that epoch, please"

Each server is an ordinary one whose producer makes nothing: it asks the dispatcher, which has each
batch made once. The command holds its own machine's server, and a relay actor holds each other.
"""
