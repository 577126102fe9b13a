"""Numbers of the protocols that can carry a DNS query, from IANA's and tcpdump's lists."""

from dnsguard.core.addresses import IPV4_MAPPED
from dnsguard.jit import inline

# Link types.
NULL_LINK, ETHERNET_LINK, PPP_LINK, BARE_IP_LINK, LOOP_LINK = 0, 1, 9, 101, 108
COOKED_LINK, COOKED_2_LINK = 113, 276
BARE_IP_LINKS = (BARE_IP_LINK, 12, 14, 228, 229)
LINK_TYPES = (
    *(NULL_LINK, ETHERNET_LINK, PPP_LINK, LOOP_LINK, COOKED_LINK, COOKED_2_LINK),
    *BARE_IP_LINKS,
)

# EtherTypes.
IPV4, IPV6, ETHERNET, PPP, PPPOE = 0x0800, 0x86DD, 0x6558, 0x880B, 0x8864
ERSPAN_2, ERSPAN_3 = 0x88BE, 0x22EB
VLAN_TAGS, MPLS = (0x8100, 0x88A8, 0x9100), (0x8847, 0x8848)

# IP protocols.
TCP, UDP, IPV6_FRAGMENT, GRE, AUTHENTICATION = 6, 17, 44, 47, 51
IP_IN_IP = (4, 41)
IPV6_OPTIONS = (0, 43, 60, 135, 139, 140)
ENCAPSULATING_PROTOCOLS = (GRE, AUTHENTICATION, IPV6_FRAGMENT, *IP_IN_IP, *IPV6_OPTIONS)

# UDP ports.
VXLAN, GENEVE, GTP_U = (4789, 8472), 6081, 2152
ENCAPSULATION_PORTS = (*VXLAN, GENEVE, GTP_U)


@inline
def mapped_ipv4(address: int) -> int:
    """Return the low word of the IPv4-mapped IPv6 address, given the four bytes as loaded."""
    return ((address ^ 2**31) - 2**31) << 32 | IPV4_MAPPED  # Address words are signed.
