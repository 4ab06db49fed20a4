//! The files that the kernel knows of, from their lookup until it forgets them.

use std::collections::HashMap;
use std::sync::Arc;

use fuser::INodeNo;

use crate::below::{Filesystem, Key};
use crate::node::Node;

pub(crate) struct Nodes {
    root: Arc<Node>,
    /// Each with the number of its lookups.
    by_id: HashMap<INodeNo, (Arc<Node>, u64)>,
    ids: HashMap<Key, INodeNo>,
    generations: u64,
}

/// The `st_ino` above. There all files are on one device, so another device's must stand apart.
pub(crate) fn inode_number(key: &Key, root_device: u64) -> u64 {
    key.inode ^ (key.device ^ root_device).rotate_left(40)
}

impl Nodes {
    pub(crate) fn new(root: Arc<Node>) -> Self {
        Self {
            root,
            by_id: HashMap::new(),
            ids: HashMap::new(),
            generations: 0,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub(crate) fn get(&self, id: INodeNo) -> Option<Arc<Node>> {
        let node = self.by_id.get(&id).map(|(node, _)| node);
        node.or((id == INodeNo::ROOT).then_some(&self.root))
            .cloned()
    }

    pub(crate) fn find(&self, key: &Key) -> Option<Arc<Node>> {
        self.get(*self.ids.get(key)?)
    }

    /// Counts a lookup.
    pub(crate) fn look_up(&mut self, key: Key, filesystem: Filesystem) -> Arc<Node> {
        if let Some((node, lookups)) = self.ids.get(&key).and_then(|id| self.by_id.get_mut(id)) {
            *lookups += 1;
            return Arc::clone(node);
        }
        self.generations += 1;
        let node = Node::new(self.free_id(&key), self.generations, key, filesystem);
        self.ids.insert(key, node.id);
        self.by_id.insert(node.id, (Arc::clone(&node), 1));
        node
    }

    /// The kernel shows a node's id as its inode number until it has asked for the attributes. So
    /// wherever it can be, it is that number.
    fn free_id(&self, key: &Key) -> INodeNo {
        let mut id = inode_number(key, self.root.key.device);
        while id <= INodeNo::ROOT.0 || self.by_id.contains_key(&INodeNo(id)) {
            id = (1 << 63) | id.wrapping_add(self.generations);
        }
        INodeNo(id)
    }

    /// Returns a node that is now forgotten, since letting go of its file may block.
    pub(crate) fn forget(&mut self, id: INodeNo, lookups: u64) -> Option<Arc<Node>> {
        let (_, count) = self.by_id.get_mut(&id)?;
        *count = count.saturating_sub(lookups);
        if *count > 0 {
            return None;
        }
        let (node, _) = self.by_id.remove(&id)?;
        self.ids.remove(&node.key);
        if self.by_id.len() < self.by_id.capacity() / 8 {
            self.by_id.shrink_to_fit();
            self.ids.shrink_to_fit();
        }
        Some(node)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nodes() -> Nodes {
        let root = Node::new(INodeNo::ROOT, 0, Key::for_test(2), Filesystem::Nfs);
        Nodes::new(root)
    }

    #[test]
    fn files_with_one_inode_number_get_nodes_of_their_own() {
        let mut nodes = nodes();
        let first = Key::for_test(50);
        let keys = [
            first,
            Key { device: 8, ..first },
            Key { mount: 2, ..first },
            Key {
                incarnation: 1,
                ..first
            },
            Key::for_test(1),
            Key::for_test(0),
        ];
        let mut ids = Vec::from(keys.map(|key| nodes.look_up(key, Filesystem::Nfs).id.0));
        assert_eq!(ids[0], 50);
        ids.extend([0, 1]);
        ids.sort_unstable();
        ids.dedup();
        assert_eq!(ids.len(), keys.len() + 2);
    }

    #[test]
    fn a_node_lives_until_all_its_lookups_are_forgotten() {
        let mut nodes = nodes();
        let key = Key::for_test(50);
        let [first, second] = [(); 2].map(|()| nodes.look_up(key, Filesystem::Nfs));
        assert!(Arc::ptr_eq(&first, &second));
        assert!(nodes.forget(first.id, 1).is_none());
        assert!(nodes.forget(first.id, 1).is_some());
        assert!(nodes.find(&key).is_none() && nodes.is_empty());
    }
}
