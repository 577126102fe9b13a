# dnsguard's configuration. Every key is optional, and is shown here with its default.
# SIGHUP applies a change, except to the keys under "Service", which take a restart.

# ---- The budget

# False incidents a day that the team can look at. It is an expectation, never a cap.
# With null, only phi holds.
incidents_per_day: 5

# The largest share of benign windows that any view may flag.
phi: 0.05

# One secret draw for each key and UTC "day", or a fresh one for each "window".
draw: day

# ---- Learning

# Baselines are learned from this many hours of traffic: 18 at least, and rounded up to a whole
# number. Then only a verdict raises one, and a later domain can earn a small, provisional one.
learning_hours: 168

# A net decides each key's room from its history and its popularity. The next two keys are
# ceilings: a key with a baseline gets at most baseline_multiple times its largest earlier window,
# plus cover_ratio times the room of a new, unlisted key. A benign verdict gives about that much.
# With null there are no baselines, and no leak bound: the paper's net alone decides.
baseline_multiple: 3

# Lower ceilings narrow the cover that known domains give, and loosen the leak bound. In a
# client's views of bytes, this ratio is 1.
cover_ratio: 10

# The game is solved again at each multiple of this, counted in UTC. During the learning period,
# a shorter time lets a leak become a baseline within the same day.
retrain_seconds: 86400
retrain_timeout_seconds: 1800

# Calibration uses this many recent days. Older history is deleted, bar the learning period.
history_days: 7

# What keeps an attacker from teaching the model. docs/learning.md explains each.
defences:
  fixed_baselines: true
  client_share: 0.05
  promotion_test: true
  screen: false

# A view totals features for a key (domain or client) over windows that divide a day.
# Features: queries, length, entropy, special, bytes, burst, new_bytes. The default is [bytes].
# The reward is the product of the features that it lists; only [bytes], the default, gives a bound.
# An incident is certain when the burst passes its baseline by certain_burst bytes.
# new_bytes is what a run of new names has cost in about the last hour, so its views catch a short
# theft. For a client it adds up new, unlisted domains, which catches malware that rotates them.
views:
  - name: domain-20s
    key: domain
    seconds: 20
    features: [length, entropy, special, bytes, burst]
    certain_burst: 1500
  - {name: domain-6h, key: domain, seconds: 21600}
  - {name: domain-24h, key: domain, seconds: 86400}
  - {name: domain-new-names, key: domain, seconds: 20, features: [new_bytes], reward: [new_bytes]}
  - {name: client-20s, key: client, seconds: 20, features: [bytes, burst], certain_burst: 1500}
  - {name: client-6h, key: client, seconds: 21600}
  - {name: client-24h, key: client, seconds: 86400}
  - {name: client-new-names, key: client, seconds: 20, features: [new_bytes], reward: [new_bytes]}

# ---- The site

# Traffic that you vouch for, and names for groups of clients. Give a file, relative to this one,
# such as allowances.yaml; it can hold the roles too. Or write both here in the same form.
allowances: []
roles: {}

# The site's own resolvers. A query to any other server is charged in full to its client too.
# The default is every private address; listing the real ones is tighter.
resolvers:
  - 10.0.0.0/8
  - 172.16.0.0/12
  - 192.168.0.0/16
  - 100.64.0.0/10
  - 127.0.0.0/8
  - 169.254.0.0/16
  - ::1/128
  - fc00::/7
  - fe80::/10

# Zones that those resolvers answer themselves, such as ad.example.com or 2.0.192.in-addr.arpa.
# Their names are not charged when asked of a resolver, so list no zone that it passes on. The
# private reverse zones are always local, and a public suffix is refused. `dnsguard check` suggests
# zones.
local_zones: []

# A domain in the top 10,000 or the top million gets the room of its tier. `tranco` is the
# list that is installed with dnsguard. Or give a file of `rank,domain` lines, relative to this one.
# With null, every domain gets the top 10,000's room, and rotation over domains is not counted.
popular_domains: tranco

# ---- Outputs and privacy

# Where the daemon's events go. Those for an output that is down wait in the state.
outputs:
  stdout: true
  file: null          # Under the systemd unit, a path in /var/log/dnsguard.
  file_mib: 100       # It rotates at this size,
  files_kept: 5       # and this many older ones are kept.
  syslog: null        # /dev/log, tcp://HOST:PORT or udp://HOST:PORT
  syslog_framing: octet-counting  # Over TCP. Or newline, for a receiver that reads lines.
  webhook: null       # An http or https address that each event is posted to.
  webhook_headers: {} # Such as {Authorization: Bearer TOKEN}.

# How long events, and the names and clients of a closed incident, are kept.
evidence_days: 30

# The cap on the state's size.
state_mib: 4096

# ---- Service

# Store and report clients only under keyed pseudonyms. Choose it before a state is first written.
pseudonyms: false

# The sources, each one or a list. docs/inputs.md shows how to set them up. With none at all, `run`
# captures on every interface. A named interface is put in promiscuous mode, as a mirror port needs.
interface: null

# Logs to follow, in any of the text formats.
follow: null

# Where resolvers send dnstap: a unix socket's path, or HOST:PORT.
dnstap: null

# The ports that DNS servers listen on, in packets and in Zeek's and Suricata's logs.
ports: [53]

# The zone of logged times that name none, such as Europe/Prague. With null, this host's.
timezone: null

# The kernel's capture buffer, for each interface. 64 MiB holds about 400,000 small packets.
ring_mib: 64

# The state directory, for every command. With null, `run` uses systemd's StateDirectory or
# ~/.local/state/dnsguard, and the other commands use none.
state: null

# Where Prometheus scrapes, or null.
metrics: 127.0.0.1:9853

# Many sensors and one detector, joined by NATS. docs/fleet.md shows how.
fleet:
  server: null        # nats://HOST:PORT or tls://HOST:PORT, or several with commas between.
                      # `forward` sends to it, and `run` takes it as its only source.
  credentials: null   # A file: NATS's .creds, or a seed, USER:PASSWORD or a token.
  tls_ca: null        # PEM files. With tls_ca or tls_cert, a server without TLS is refused.
  tls_cert: null
  tls_key: null
  wait_seconds: 10    # For `run`: the longest that live queries wait for another sensor.
  sensor: null        # For `forward`: its name,
  spool: null         # where batches wait (by default, under ~/.local/state/dnsguard-spool),
  spool_mib: 1024     # and that folder's cap.
