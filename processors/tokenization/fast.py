def accelerated(spec, fallback):
    return None
