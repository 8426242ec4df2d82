"""Keeps a job running that the first release submitted, after nodewise has been upgraded.

Snakemake gives a job its cached copy of the Snakefile, which then imports the installed package.
So `Controller` must keep this name here, and the methods that the release's rules call.
"""

from nodewise.workflow.submit.controller import Controller

__all__ = ["Controller"]
