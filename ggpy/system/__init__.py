"""What ggpy needs of the operating system: safe writes, mapped files, forks and Ctrl-C."""
