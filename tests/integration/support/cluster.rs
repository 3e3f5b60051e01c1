//! A Redis Cluster of three masters, whose slots a test can move.

use std::ops::Range;

use super::{Redis, ReservedPort, wait_until};

pub struct RedisCluster {
    pub masters: [Redis; 3],
    bus_ports: Vec<ReservedPort>,
}

impl RedisCluster {
    /// The slots that each master starts with.
    pub const INITIAL_SLOTS: [Range<u16>; 3] = [0..5461, 5461..10922, 10922..16384];

    pub fn start() -> Self {
        let bus_ports = [(); 3].map(|()| ReservedPort::reserve());
        let masters = bus_ports.each_ref().map(start_node);
        for (index, (master, slots)) in masters.iter().zip(Self::INITIAL_SLOTS).enumerate() {
            let (first_slot, last_slot) = (slots.start, slots.end - 1);
            master.execute(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
            master.execute(&format!("CLUSTER ADDSLOTSRANGE {first_slot} {last_slot}"));
            for (peer, bus_port) in masters.iter().zip(&bus_ports).take(index) {
                send_cluster_meet(master, peer, bus_port);
            }
        }
        let cluster = Self {
            masters,
            bus_ports: bus_ports.into(),
        };
        wait_until("the cluster forms", || {
            cluster.masters.iter().all(is_serving)
        });
        cluster
    }

    /// The URL of the first master.
    pub fn url(&self) -> String {
        self.masters[0].url()
    }

    /// Starts a replica of the master at `master_index`. `CLUSTER FAILOVER TAKEOVER` promotes it.
    pub fn add_replica(&mut self, master_index: usize) -> Redis {
        let bus_port = ReservedPort::reserve();
        let replica = start_node(&bus_port);
        for master in &self.masters {
            send_cluster_meet(master, &replica, &bus_port);
        }
        self.bus_ports.push(bus_port);
        let knows_peer = |node: &Redis, peer: &Redis| {
            node.query::<String>("CLUSTER NODES")
                .contains(&get_node_id(peer))
        };
        wait_until("the replica joins", || {
            let mut masters = self.masters.iter();
            masters.all(|master| knows_peer(master, &replica) && knows_peer(&replica, master))
        });
        // Until the replica has received gossip from every master, a takeover would claim a stale
        // config epoch.
        wait_until("the replica learns the slots", || is_serving(&replica));
        replica.execute(&format!(
            "CLUSTER REPLICATE {}",
            get_node_id(&self.masters[master_index])
        ));
        wait_until("the replica has the master's keys", || {
            let info: String = replica.query("INFO replication");
            info.contains("master_link_status:up")
        });
        replica
    }

    /// Moves `slots`, one at a time, from the master at `source_index` to the one at
    /// `target_index`.
    pub fn reshard(&self, slots: Range<u16>, source_index: usize, target_index: usize) {
        for slot in slots {
            self.migrate_keys(slot, source_index, target_index);
            self.reassign_slot(slot, source_index, target_index);
        }
    }

    /// First phase of a slot migration, after which the source master replies with ASK.
    pub fn migrate_keys(&self, slot: u16, source_index: usize, target_index: usize) {
        let (source, target) = (&self.masters[source_index], &self.masters[target_index]);
        target.execute(&format!(
            "CLUSTER SETSLOT {slot} IMPORTING {}",
            get_node_id(source)
        ));
        source.execute(&format!(
            "CLUSTER SETSLOT {slot} MIGRATING {}",
            get_node_id(target)
        ));
        let keys: Vec<Vec<u8>> = source.query(&format!("CLUSTER GETKEYSINSLOT {slot} 1000000"));
        if !keys.is_empty() {
            redis::cmd("MIGRATE")
                .arg(("127.0.0.1", target.address().port(), "", 0, 60_000))
                .arg(("REPLACE", "KEYS", keys))
                .exec(&mut source.open_connection())
                .unwrap();
        }
    }

    /// Second phase of a slot migration, after which the source master replies with MOVED.
    pub fn reassign_slot(&self, slot: u16, source_index: usize, target_index: usize) {
        let command = format!(
            "CLUSTER SETSLOT {slot} NODE {}",
            get_node_id(&self.masters[target_index])
        );
        for index in [target_index, source_index] {
            self.masters[index].execute(&command);
        }
    }
}

fn is_serving(node: &Redis) -> bool {
    let info: String = node.query("CLUSTER INFO");
    info.contains("cluster_state:ok") && info.contains("cluster_slots_ok:16384")
}

fn get_node_id(master: &Redis) -> String {
    master.query("CLUSTER MYID")
}

fn start_node(bus_port: &ReservedPort) -> Redis {
    Redis::builder()
        .setting("cluster-enabled", "yes")
        .setting("cluster-port", &bus_port.number().to_string())
        .setting("repl-diskless-sync-delay", "0")
        .start()
}

fn send_cluster_meet(node: &Redis, peer: &Redis, peer_bus_port: &ReservedPort) {
    let (port, bus_port) = (peer.address().port(), peer_bus_port.number());
    node.execute(&format!("CLUSTER MEET 127.0.0.1 {port} {bus_port}"));
}
