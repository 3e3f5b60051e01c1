//! Routes a pipeline to the masters of a Redis Cluster, and follows redirections during slot
//! migration.
//!
//! The `redis` crate's cluster client sleeps between retries and gives each its own timeout. This
//! one queries all masters concurrently, never sleeps, and applies one deadline to all
//! redirections. A master that is down fails only the commands for its own slots.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use redis::cluster_routing::Slot;
use redis::{RedisError, ServerErrorKind, Value};

use super::connection_pool::ConnectionPool;
use super::pipeline::Pipeline;
use super::{CommandResult, Error, PROBE_TIMEOUT};

/// A key may get MOVED, then ASK, then MOVED again as its migration ends.
const MAX_ROUTING_ATTEMPTS: usize = 5;

const ASKING_COMMAND: &[u8] = b"*1\r\n$6\r\nASKING\r\n";

pub(super) struct Cluster {
    seed: Arc<ConnectionPool>,
    slot_map: RwLock<Arc<SlotMap>>,
}

/// The last known assignment of slots to nodes. If it is stale, the nodes reply with redirections.
#[derive(Default)]
struct SlotMap {
    /// Indices into `masters`.
    slots: foldhash::HashMap<Slot, usize>,
    masters: Vec<Arc<ConnectionPool>>,
    /// Queried only for a new slot map, when masters are unreachable.
    replicas: Vec<Arc<ConnectionPool>>,
}

/// The commands sent to one node in one routing attempt.
struct NodeRequest {
    server: Arc<ConnectionPool>,
    /// Whether the node is still importing these keys, so that each command must be preceded by
    /// ASKING.
    is_asking: bool,
    indices: Vec<usize>,
    bytes: Vec<u8>,
}

#[derive(Default)]
struct RoutingPlan(Vec<NodeRequest>);

/// The state of one pipeline across its routing attempts.
struct PipelineCall<'a> {
    pipeline: &'a Pipeline<'a>,
    results: Vec<CommandResult>,
    deadline: Instant,
    /// Granted once after a timeout, since the unresponsive master has consumed the time of the
    /// other masters.
    deadline_extension: Option<Duration>,
    record_error: &'a dyn Fn(&Arc<ConnectionPool>, &Error),
}

impl PipelineCall<'_> {
    fn fail_commands(&mut self, request: &NodeRequest, error: &Error) {
        for &index in &request.indices {
            self.results[index] = Err(error.clone());
        }
    }

    fn handle_node_error(&mut self, request: &NodeRequest, error: &Error) {
        (self.record_error)(&request.server, error);
        self.fail_commands(request, error);
        if let Some(extension) = self.deadline_extension.take_if(|_| error.is_timeout()) {
            self.deadline = Instant::now() + extension;
        }
    }
}

impl Cluster {
    pub(super) fn new(seed: Arc<ConnectionPool>) -> Self {
        let slot_map = RwLock::default();
        Self { seed, slot_map }
    }

    /// Returns one result per command, in order, with all redirections followed. Calls
    /// `record_error` for each node that fails.
    pub(super) fn execute_pipeline(
        &self,
        pipeline: &Pipeline,
        timeout: Duration,
        record_error: &dyn Fn(&Arc<ConnectionPool>, &Error),
    ) -> Vec<CommandResult> {
        let slot_map = self.slot_map();
        let mut plan = RoutingPlan::default();
        for index in 0..pipeline.len() {
            let master = slot_map
                .find_master(pipeline.get_key(index))
                .unwrap_or(&self.seed);
            plan.add_command(master, false, pipeline, index);
        }
        let mut call = PipelineCall {
            pipeline,
            results: vec![Ok(Value::Nil); pipeline.len()],
            deadline: Instant::now() + timeout,
            deadline_extension: Some(timeout),
            record_error,
        };
        for _ in 0..MAX_ROUTING_ATTEMPTS {
            plan = self.execute_plan(&plan, &mut call);
        }
        for request in &plan.0 {
            call.fail_commands(request, &Error::too_many_redirections());
        }
        call.results
    }

    /// Stores the results of `plan` in `call`, and returns a plan for the redirected commands.
    fn execute_plan(&self, plan: &RoutingPlan, call: &mut PipelineCall) -> RoutingPlan {
        let mut in_flight = Vec::new();
        for request in &plan.0 {
            if !request.server.breaker.is_up() {
                call.fail_commands(request, &Error::circuit_open());
                continue;
            }
            let reply_count = request.indices.len() * request.replies_per_command();
            match (request.server).send_commands(&request.bytes, reply_count, call.deadline) {
                Ok(pending) => in_flight.push((request, pending)),
                Err(error) => call.handle_node_error(request, &error),
            }
        }
        let mut next_plan = RoutingPlan::default();
        let mut refresh_source = None;
        for (request, pending) in in_flight {
            let replies = pending.with_deadline(call.deadline).read_replies();
            let replies = match replies.and_then(check_node_availability) {
                Ok(replies) => replies,
                Err(error) => {
                    call.handle_node_error(request, &error);
                    continue;
                }
            };
            let step = request.replies_per_command();
            let node_replies = replies.into_iter().skip(step - 1).step_by(step);
            for (&index, reply) in request.indices.iter().zip(node_replies) {
                let Some((host, port, is_asking)) = parse_redirection(&reply) else {
                    call.results[index] = Error::check_reply(&reply).map(|()| reply);
                    continue;
                };
                let slot_map = self.slot_map();
                let known_nodes = next_plan
                    .0
                    .iter()
                    .map(|request| &request.server)
                    .chain(slot_map.nodes());
                match request.server.for_cluster_node(&host, port) {
                    Ok(target) => {
                        let target = reuse_known_node(target, known_nodes);
                        next_plan.add_command(&target, is_asking, call.pipeline, index);
                    }
                    Err(error) => call.results[index] = Err(error),
                }
                if !is_asking {
                    refresh_source = Some(&request.server);
                }
            }
        }
        if let Some(server) = refresh_source
            && let Err(error) = self.refresh_slot_map(server, call.deadline)
        {
            (call.record_error)(server, &error);
        }
        next_plan
    }

    /// Returns the masters, or the seed until a slot map has been loaded.
    pub(super) fn list_masters(&self) -> Vec<Arc<ConnectionPool>> {
        match &self.slot_map().masters[..] {
            [] => vec![Arc::clone(&self.seed)],
            masters => masters.to_vec(),
        }
    }

    /// Reloads the slot map from the first other node that responds, and returns whether `server`
    /// no longer has slots. Nodes that are up are queried first, and the seed is the last resort.
    pub(super) fn has_replaced(&self, server: &Arc<ConnectionPool>) -> bool {
        let known_map = self.slot_map();
        let mut sources = Vec::from_iter(known_map.nodes().chain([&self.seed]));
        sources.sort_by_key(|node| !node.breaker.is_up());
        let mut sources = sources
            .into_iter()
            .filter(|node| !Arc::ptr_eq(node, server));
        sources.any(|node| {
            self.refresh_slot_map(node, Instant::now() + PROBE_TIMEOUT)
                .is_ok()
        }) && !(self.list_masters().iter()).any(|master| Arc::ptr_eq(master, server))
    }

    pub(super) fn refresh_slot_map(
        &self,
        server: &Arc<ConnectionPool>,
        deadline: Instant,
    ) -> Result<(), Error> {
        let reply = server.execute_command(&["CLUSTER", "SLOTS"], deadline)?;
        let slot_map =
            SlotMap::parse(&reply, server, &self.slot_map()).ok_or_else(Error::unexpected_reply)?;
        *self.slot_map.write() = Arc::new(slot_map);
        Ok(())
    }

    fn slot_map(&self) -> Arc<SlotMap> {
        Arc::clone(&self.slot_map.read())
    }
}

impl SlotMap {
    /// Parses the reply to CLUSTER SLOTS: `[first, last, master, replicas...]` for each range.
    fn parse(reply: &Value, source: &ConnectionPool, old_map: &Self) -> Option<Self> {
        let mut slot_map = Self::default();
        for range in reply.as_sequence()? {
            let [
                Value::Int(first_slot),
                Value::Int(last_slot),
                master,
                replicas @ ..,
            ] = range.as_sequence()?
            else {
                return None;
            };
            let parse_node = |value| {
                let (host, port) = parse_endpoint(value)?;
                Some(reuse_known_node(
                    source.for_cluster_node(host, port).ok()?,
                    old_map.nodes(),
                ))
            };
            let master = insert_node(&mut slot_map.masters, parse_node(master)?);
            for slot in *first_slot..=*last_slot {
                slot_map
                    .slots
                    .insert(Slot::new(slot.try_into().ok()?)?, master);
            }
            for replica in replicas {
                insert_node(&mut slot_map.replicas, parse_node(replica)?);
            }
        }
        Some(slot_map)
    }

    fn find_master(&self, key: &[u8]) -> Option<&Arc<ConnectionPool>> {
        self.masters.get(*self.slots.get(&Slot::for_key(key))?)
    }

    fn nodes(&self) -> impl Iterator<Item = &Arc<ConnectionPool>> {
        self.masters.iter().chain(&self.replicas)
    }
}

/// Returns `replies` unless they show that the node cannot serve any command. A redirection shows
/// that it can.
pub(super) fn check_node_availability(replies: Vec<Value>) -> Result<Vec<Value>, Error> {
    let final_replies = (replies.iter()).filter(|reply| parse_redirection(reply).is_none());
    Error::check_availability(final_replies).map(|()| replies)
}

/// Returns the index of `node` in `nodes`, appending it if it is new.
fn insert_node(nodes: &mut Vec<Arc<ConnectionPool>>, node: Arc<ConnectionPool>) -> usize {
    let position = nodes
        .iter()
        .position(|existing| existing.address() == node.address());
    position.unwrap_or_else(|| {
        nodes.push(node);
        nodes.len() - 1
    })
}

impl RoutingPlan {
    fn add_command(
        &mut self,
        server: &Arc<ConnectionPool>,
        is_asking: bool,
        pipeline: &Pipeline,
        index: usize,
    ) {
        let is_match = |request: &NodeRequest| {
            Arc::ptr_eq(&request.server, server) && request.is_asking == is_asking
        };
        let position = self.0.iter().position(is_match).unwrap_or_else(|| {
            self.0.push(NodeRequest {
                server: Arc::clone(server),
                is_asking,
                indices: Vec::new(),
                bytes: Vec::new(),
            });
            self.0.len() - 1
        });
        let request = &mut self.0[position];
        if is_asking {
            request.bytes.extend_from_slice(ASKING_COMMAND);
        }
        request.bytes.extend_from_slice(pipeline.get_command(index));
        request.indices.push(index);
    }
}

impl NodeRequest {
    fn replies_per_command(&self) -> usize {
        1 + usize::from(self.is_asking)
    }
}

/// Returns the known node with the address of `server`, to reuse its connection pool, or else
/// `server`.
fn reuse_known_node<'a>(
    server: ConnectionPool,
    mut known_nodes: impl Iterator<Item = &'a Arc<ConnectionPool>>,
) -> Arc<ConnectionPool> {
    match known_nodes.find(|node| node.address() == server.address()) {
        Some(node) => Arc::clone(node),
        None => Arc::new(server),
    }
}

/// Parses a node as `[host, port, ...]`. An empty or nil host means the host of the queried node.
fn parse_endpoint(node: &Value) -> Option<(&str, u16)> {
    let [host, Value::Int(port), ..] = node.as_sequence()? else {
        return None;
    };
    let host = match host {
        Value::BulkString(host) => str::from_utf8(host).ok()?,
        _ => "",
    };
    Some((host, u16::try_from(*port).ok()?))
}

/// Returns the host and port of a MOVED or ASK reply, and whether it was ASK.
fn parse_redirection(reply: &Value) -> Option<(String, u16, bool)> {
    let Value::ServerError(error) = reply else {
        return None;
    };
    let is_asking = error.kind() == Some(ServerErrorKind::Ask);
    let error = RedisError::from(error.clone());
    let (host, port) = error.redirect_node()?.0.rsplit_once(':')?;
    Some((host.into(), port.parse().ok()?, is_asking))
}
