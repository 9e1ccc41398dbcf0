//! A small cache that forgets what was used least lately.

use std::collections::BTreeMap;
use std::ops::Range;

/// Holds two generations of half the limit each. When the young one fills, the old one is dropped,
/// and a hit in the old one makes its value young again.
pub(crate) struct Cache<K, V> {
    young: BTreeMap<K, (V, usize)>,
    old: BTreeMap<K, (V, usize)>,
    young_weight: usize,
    weight_max: usize,
}

impl<K: Ord + Copy, V: Clone> Cache<K, V> {
    pub fn new(weight_max: usize) -> Self {
        Self {
            young: BTreeMap::new(),
            old: BTreeMap::new(),
            young_weight: 0,
            weight_max,
        }
    }

    pub fn get(&mut self, key: K) -> Option<V> {
        if let Some((value, _)) = self.young.get(&key) {
            return Some(value.clone());
        }
        let (value, weight) = self.old.remove(&key)?;
        self.insert(key, value.clone(), weight);
        Some(value)
    }

    pub fn insert(&mut self, key: K, value: V, weight: usize) {
        self.remove(key);
        if self.young_weight + weight > self.weight_max / 2 {
            self.old = std::mem::take(&mut self.young);
            self.young_weight = 0;
        }
        self.young_weight += weight;
        self.young.insert(key, (value, weight));
    }

    pub fn remove(&mut self, key: K) {
        self.old.remove(&key);
        if let Some((_, weight)) = self.young.remove(&key) {
            self.young_weight -= weight;
        }
    }

    pub fn remove_range(&mut self, keys: Range<K>) {
        self.old.extract_if(keys.clone(), |_, _| true).count();
        let removed = self.young.extract_if(keys, |_, _| true);
        self.young_weight -= removed.map(|(_, (_, weight))| weight).sum::<usize>();
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.weight_max);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_stays_within_its_weight_and_keeps_what_is_used() {
        let mut cache = Cache::new(10);
        for key in 0..100 {
            cache.insert(key, key, 1);
            assert_eq!(cache.get(0), Some(0));
        }
        assert!(cache.young.len() + cache.old.len() <= 10);
        assert_eq!((cache.get(1), cache.get(99)), (None, Some(99)));
    }

    #[test]
    fn a_removed_range_leaves_both_generations_and_makes_room() {
        let mut cache = Cache::new(10);
        (0..8).for_each(|key| cache.insert(key, key, 1));
        cache.remove_range(3..7);
        assert!(cache.old.keys().eq(&[0, 1, 2]) && cache.young.keys().eq(&[7]));
        assert_eq!(cache.young_weight, 1);
    }
}
