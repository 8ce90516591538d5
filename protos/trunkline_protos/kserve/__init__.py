"""The KServe v2 protocol. Its stubs clash with tritonclient's, so `import trunkline` must not load them."""
