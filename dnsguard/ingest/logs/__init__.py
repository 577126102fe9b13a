"""The text logs of resolvers, Zeek and Suricata to query rows."""
