"""A worker: one slice of one model, behind the gRPC contract."""
