def parse(version):
    return tuple(version.split("."))


def newest(versions):
    return max(versions, key=parse)
