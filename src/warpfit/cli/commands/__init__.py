"""The subcommands of `warpfit`."""
