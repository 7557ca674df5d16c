"""The part of the pipeline that depends on the kind of hardware, behind protocol.Backend."""
