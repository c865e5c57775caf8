"""Reaching the engines: transports, replicas, pools and their health."""
