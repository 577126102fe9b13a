"""Parse the text logs of resolvers, Zeek and Suricata into query rows."""
