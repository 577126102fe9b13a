# Traffic that you vouch for. Name this file under `allowances` in dnsguard.yaml, and reload.

# Names for groups of clients. Incidents show them. A role whose name starts with nat, forwarder,
# resolver, proxy or vpn marks its addresses as shared.
roles:
  mail-servers: [192.0.2.0/28]
  nat: [192.0.2.254]

allowances:
  - suffix: dnsbl.example.org   # This name, and all below it. 10.in-addr.arpa works too.
    clients: [mail-servers]     # Roles, addresses and networks. Leave it out for every client.
    bytes_per_day: 200 kB       # For all of them together. What passes it is charged as usual.
    expires: 2099-06-30         # Its last day, in UTC. Leave it out for never.
    reason: The mail filter looks up each sender.
