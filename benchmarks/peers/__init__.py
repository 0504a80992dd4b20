"""The engines that Tokenloom is compared with."""
