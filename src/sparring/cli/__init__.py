"""The command line: parse, call, print."""

from sparring.cli.app import main as main
