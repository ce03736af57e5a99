"""One stream across a Ray cluster.

    replicas (actors) ──Ray's object store──▶ one station per machine ──shared memory──▶ trainers
            ▲                                          │
            └────── the hub, in the command ◀──────────┘  "these samples of that epoch, please"

A station is an ordinary server whose producer makes nothing: it asks the hub, which has each
batch made once. The command holds its own machine's station, and a relay actor holds each other.
"""
