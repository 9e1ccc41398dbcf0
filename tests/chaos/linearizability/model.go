package main

// What a metadata store may do with one pair of keys, one operation at a time.

import (
	"encoding/json"
	"fmt"

	"github.com/anishathalye/porcupine"
)

// A key that is absent has neither a value nor a revision. One that was written by a commit of
// unknown outcome, and that nobody has read, has a value and no revision.
type key struct {
	value, revision optional
}

type state struct {
	keys [2]key
	// The highest revision so far. Each write gets a higher one.
	newest uint64
	// The history is over, and the commits of unknown outcome that are left were never applied.
	over bool
}

func (s state) meets(conditions []condition) bool {
	for _, each := range conditions {
		held := s.keys[each.Key]
		if held.revision != each.Revision || held.value.present != each.Revision.present {
			return false
		}
	}
	return true
}

func (s state) apply(commit *operation) (bool, state) {
	if !s.meets(commit.Conditions) {
		return false, s
	}
	if len(commit.Writes) > 0 && commit.Revision.present {
		if commit.Revision.number <= s.newest {
			return false, s
		}
		s.newest = commit.Revision.number
	}
	for _, write := range commit.Writes {
		s.keys[write.Key] = key{}
		if write.Value.present {
			s.keys[write.Key] = key{write.Value, commit.Revision}
		}
	}
	return true, s
}

func (s state) step(op *operation) (bool, state) {
	switch {
	case op.Kind == end:
		s.over = true
		return true, s
	case op.Kind == read:
		return s.keys[op.Key] == key{op.Value, op.Revision}, s
	case op.Outcome == rejected:
		return !s.meets(op.Conditions), s
	case op.Outcome == unknown && s.over:
		// Letting it do nothing at any earlier point would double the search for each such commit.
		return true, s
	default:
		return s.apply(op)
	}
}

var model = porcupine.Model{
	Init: func() any { return state{} },
	Step: func(before, input, _ any) (bool, any) {
		return before.(state).step(input.(*operation))
	},
	DescribeOperation: func(input, _ any) string {
		text, _ := json.Marshal(input)
		return string(text)
	},
	DescribeState: func(s any) string { return fmt.Sprintf("%+v", s) },
}
