"""The entry point of the tests' platform. vLLM loads it before a platform can be imported."""


def platform():
    return "tests.engine.cpu_platform.Platform"
