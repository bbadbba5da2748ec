"""The tokenwire server. Its public interface is the command line and HTTP."""
