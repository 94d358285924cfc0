"""The entry point of the tests' platform, apart because vLLM loads it while it imports platforms."""


def platform():
    return "tests.engine.cpu_platform.Platform"
