//! Reading and changing network interfaces through rtnetlink.

use super::{
    interface::{Interface, not_found_message},
    netlink::{self, Reply},
};
use anyhow::{Context, Result};
use libc::NETLINK_ROUTE;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP, ParseableParametrized};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressHeader, AddressMessage},
    link::{
        InfoKind, LinkAttribute, LinkFlags, LinkHeader, LinkInfo, LinkLayerType, LinkMessage, Prop,
    },
};
use std::{
    io,
    net::{IpAddr, Ipv4Addr},
};

fn request(message: Message, flags: u16) -> io::Result<Vec<Reply>> {
    netlink::request(NETLINK_ROUTE, message, flags)
}

pub fn interfaces() -> Result<Vec<Interface>> {
    dump_interfaces().context("cannot list the network interfaces")
}

pub fn find_interface(name: &str) -> Result<Interface> {
    let all = interfaces()?;
    let found = all.iter().find(|interface| interface.is_called(name));
    found
        .cloned()
        .with_context(|| not_found_message(name, &all))
}

fn dump_interfaces() -> io::Result<Vec<Interface>> {
    let links = request(Message::GetLink(LinkMessage::default()), NLM_F_DUMP)?;
    let mut interfaces: Vec<_> = links.iter().filter_map(parse_link).collect();
    interfaces.sort_by_key(|interface| interface.index);
    let addresses = request(Message::GetAddress(AddressMessage::default()), NLM_F_DUMP)?;
    for (index, address) in addresses.iter().filter_map(parse_address) {
        if let Ok(owner) = interfaces.binary_search_by_key(&index, |interface| interface.index) {
            interfaces[owner].addresses.push(address);
        }
    }
    Ok(interfaces)
}

fn parse_link(reply: &Reply) -> Option<Interface> {
    let header = LinkHeader::parse(&reply.0).ok()?;
    let mut interface = Interface {
        index: header.index,
        ethernet: header.link_layer_type == LinkLayerType::Ether,
        loopback: header.flags.contains(LinkFlags::Loopback),
        up: header.flags.contains(LinkFlags::Up),
        carrier: header.flags.contains(LinkFlags::LowerUp),
        ..Interface::default()
    };
    let mut linked_elsewhere = false;
    for attribute in reply.attributes(size_of::<libc::ifinfomsg>()) {
        match LinkAttribute::parse_with_param(&attribute, header.interface_family) {
            Ok(LinkAttribute::IfName(name)) => interface.name = name,
            Ok(LinkAttribute::Mtu(mtu)) => interface.mtu = mtu,
            Ok(LinkAttribute::Address(mac)) => interface.zero_mac = mac == [0; 6],
            Ok(LinkAttribute::Link(index)) => interface.linked_to = Some(index),
            Ok(LinkAttribute::LinkNetNsId(_)) => linked_elsewhere = true,
            Ok(LinkAttribute::LinkInfo(info)) => {
                interface.kind = info.iter().find_map(|item| match item {
                    LinkInfo::Kind(kind) => Some(kind.to_string()),
                    _ => None,
                });
            }
            Ok(LinkAttribute::PropList(properties)) => {
                for property in properties {
                    if let Prop::AltIfName(name) = property {
                        interface.altnames.push(name);
                    }
                }
            }
            _ => {}
        }
    }
    interface.linked_to.take_if(|_| linked_elsewhere);
    (!interface.name.is_empty()).then_some(interface)
}

/// The interface's index, and the address.
fn parse_address(reply: &Reply) -> Option<(u32, IpAddr)> {
    let header = AddressHeader::parse(&reply.0).ok()?;
    let (mut local, mut address) = (None, None);
    for attribute in reply.attributes(size_of::<libc::ifaddrmsg>()) {
        match AddressAttribute::parse_with_param(&attribute, header.family) {
            Ok(AddressAttribute::Local(found)) => local = Some(found),
            Ok(AddressAttribute::Address(found)) => address = Some(found),
            _ => {}
        }
    }
    // On a point-to-point link, `Address` is the peer's.
    Some((header.index, local.or(address)?))
}

fn link_message(index: u32, flags_to_set: LinkFlags, attributes: Vec<LinkAttribute>) -> Message {
    let mut link = LinkMessage::default();
    link.header.index = index;
    link.header.flags = flags_to_set;
    link.header.change_mask = flags_to_set;
    link.attributes = attributes;
    Message::NewLink(link)
}

pub fn set_up(interface: &Interface) -> io::Result<()> {
    request(link_message(interface.index, LinkFlags::Up, Vec::new()), 0).map(drop)
}

pub fn set_mac(interface: &Interface, mac: [u8; 6]) -> io::Result<()> {
    let attributes = vec![LinkAttribute::Address(mac.into())];
    request(
        link_message(interface.index, LinkFlags::empty(), attributes),
        0,
    )
    .map(drop)
}

/// Makes a dummy interface that is up.
pub fn add_dummy(name: &str, mtu: u32, mac: [u8; 6]) -> io::Result<()> {
    let attributes = vec![
        LinkAttribute::IfName(name.into()),
        LinkAttribute::Mtu(mtu),
        LinkAttribute::Address(mac.into()),
        LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Dummy)]),
    ];
    request(link_message(0, LinkFlags::Up, attributes), NLM_F_CREATE).map(drop)
}

pub fn add_address(interface: &Interface, address: Ipv4Addr, prefix_length: u8) -> io::Result<()> {
    let mut message = AddressMessage::default();
    message.header.family = AddressFamily::Inet;
    message.header.prefix_len = prefix_length;
    message.header.index = interface.index;
    message.attributes = vec![AddressAttribute::Local(address.into())];
    request(Message::NewAddress(message), NLM_F_CREATE).map(drop)
}
