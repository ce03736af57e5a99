# Make the batches in Ray actors, and serve them on every machine of the cluster.
address: null  # A running Ray: auto, or its head's host:port. null starts a private one here.
replicas: null  # Copies of the producer. null: one per GPU, or one if there is none.
cpus: null  # CPUs reserved per replica. null: 1, or on a private Ray an equal share.
gpus: null  # GPUs reserved per replica. null: one, or a share if replicas outnumber them.
prefetch: 2  # Batches that a replica is given at a time. Raise it to the producer's num_workers.
max_lead: 32  # Batches by which one machine can lead another before it waits.
timeout: 10  # Seconds of silence after which a machine counts as lost.
