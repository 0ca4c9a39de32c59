"""The PyTorch device "vk". Importing `pumice.eager` registers it."""
