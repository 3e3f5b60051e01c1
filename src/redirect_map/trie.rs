//! A radix trie over case-folded paths, with an extra edge for a placeholder.
//!
//! A walk visits each node at most once, and does not recurse.

pub type NodeId = u32;
pub const ROOT: NodeId = 0;

#[derive(Default)]
struct Node<T> {
    /// The bytes on the edge from the parent. Empty for the root and after a placeholder.
    label: Box<[u8]>,
    /// The first byte of each child's label, and the child. Sorted.
    children: Vec<(u8, NodeId)>,
    placeholder_child: Option<NodeId>,
    value: T,
}

pub struct Trie<T> {
    nodes: Vec<Node<T>>,
}

impl<T: Default> Trie<T> {
    pub fn new() -> Self {
        Self {
            nodes: vec![Node::default()],
        }
    }

    pub fn get_value_mut(&mut self, node_id: NodeId) -> &mut T {
        &mut self.nodes[node_id as usize].value
    }

    /// Returns the node that `literal` leads to from `node_id`, and creates it if needed.
    pub fn insert_literal(&mut self, mut node_id: NodeId, mut literal: &[u8]) -> NodeId {
        while let Some(&first_byte) = literal.first() {
            let new_id = self.nodes.len() as NodeId;
            let children = &mut self.nodes[node_id as usize].children;
            let index = match children.binary_search_by_key(&first_byte, |&(byte, _)| byte) {
                Ok(index) => index,
                Err(index) => {
                    children.insert(index, (first_byte, new_id));
                    self.nodes.push(Node {
                        label: literal.into(),
                        ..Node::default()
                    });
                    return new_id;
                }
            };
            let mut child_id = children[index].1;
            let child = &mut self.nodes[child_id as usize];
            let common_length = child
                .label
                .iter()
                .zip(literal)
                .take_while(|(left, right)| left == right)
                .count();
            if common_length < child.label.len() {
                let parent = Node {
                    label: literal[..common_length].into(),
                    children: vec![(child.label[common_length], child_id)],
                    ..Node::default()
                };
                child.label = child.label[common_length..].into();
                self.nodes.push(parent);
                self.nodes[node_id as usize].children[index].1 = new_id;
                child_id = new_id;
            }
            node_id = child_id;
            literal = &literal[common_length..];
        }
        node_id
    }

    /// Returns the node that a placeholder leads to from `node_id`, and creates it if needed.
    pub fn insert_placeholder(&mut self, node_id: NodeId) -> NodeId {
        let new_id = self.nodes.len() as NodeId;
        let child_id = *self.nodes[node_id as usize]
            .placeholder_child
            .get_or_insert(new_id);
        if child_id == new_id {
            self.nodes.push(Node::default());
        }
        child_id
    }

    /// Calls `visit` with the value of each node that a prefix of `path` leads to, and whether that
    /// prefix is all of `path`. `stack` is scratch space.
    #[inline]
    pub fn walk_path(
        &self,
        path: &[u8],
        stack: &mut Vec<(NodeId, usize)>,
        mut visit: impl FnMut(&T, bool),
    ) {
        let mut next = Some((ROOT, 0));
        while let Some((node_id, offset)) = next.take().or_else(|| stack.pop()) {
            let node = &self.nodes[node_id as usize];
            let Some(rest) = path[offset..].strip_prefix(&*node.label) else {
                continue;
            };
            visit(&node.value, rest.is_empty());
            let Some(&first_byte) = rest.first() else {
                continue;
            };
            let offset = path.len() - rest.len();
            if let Some(child_id) = node.placeholder_child
                && first_byte != b'/'
            {
                stack.push((child_id, offset + get_segment_length(rest)));
            }
            let child = node.children.iter().find(|&&(byte, _)| byte == first_byte);
            next = child.map(|&(_, child_id)| (child_id, offset));
        }
    }
}

/// Returns the number of bytes before the first `/` of `path`.
#[inline]
pub fn get_segment_length(path: &[u8]) -> usize {
    memchr::memchr(b'/', path).unwrap_or(path.len())
}
