package main

// The files that `geminga perf metadata --history` writes.

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"

	"github.com/anishathalye/porcupine"
)

const (
	read   = "read"
	commit = "commit"
	// In no file. It comes after every answer.
	end = "end"

	applied  = "applied"
	rejected = "rejected"
	unknown  = "unknown"
)

// A number or null. Unlike a pointer, it compares by value.
type optional struct {
	number  uint64
	present bool
}

func (o *optional) UnmarshalJSON(text []byte) error {
	o.present = string(text) != "null"
	return json.Unmarshal(text, &o.number)
}

func (o optional) MarshalJSON() ([]byte, error) {
	if !o.present {
		return []byte("null"), nil
	}
	return json.Marshal(o.number)
}

type condition struct {
	Key      uint     `json:"key"`
	Revision optional `json:"revision"`
}

type write struct {
	Key   uint     `json:"key"`
	Value optional `json:"value"`
}

type operation struct {
	Client   int      `json:"client"`
	Pair     int      `json:"pair"`
	Began    int64    `json:"began_ns"`
	Ended    int64    `json:"ended_ns"`
	Kind     string   `json:"kind"`
	Revision optional `json:"revision,omitzero"`

	Key   uint     `json:"key,omitzero"`
	Value optional `json:"value,omitzero"`

	Conditions []condition `json:"conditions,omitzero"`
	Writes     []write     `json:"writes,omitzero"`
	Outcome    string      `json:"outcome,omitzero"`

	// The place of its file among all.
	process int
}

func (op *operation) isWellFormed() bool {
	sound := op.Began <= op.Ended && op.Key < 2
	for _, each := range op.Conditions {
		sound = sound && each.Key < 2
	}
	for _, each := range op.Writes {
		sound = sound && each.Key < 2
	}
	switch {
	case op.Kind == read:
		return sound && op.Value.present == op.Revision.present
	case op.Kind == commit && op.Outcome == applied:
		return sound && op.Revision.present
	case op.Kind == commit && (op.Outcome == rejected || op.Outcome == unknown):
		return sound && !op.Revision.present
	default:
		return false
	}
}

// load returns the operations on each pair of keys. No operation touches two pairs, so the whole
// is linearizable if each of these is.
func load(paths []string) (map[int][]*operation, error) {
	pairs := map[int][]*operation{}
	for process, path := range paths {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		decoder := json.NewDecoder(file)
		decoder.DisallowUnknownFields()
		for line := 1; ; line++ {
			op := &operation{process: process}
			err := decoder.Decode(op)
			if err == io.EOF {
				break
			}
			if err == nil && !op.isWellFormed() {
				err = errors.New("this is no operation")
			}
			if err != nil {
				return nil, fmt.Errorf("%s, line %d: %w", path, line, err)
			}
			pairs[op.Pair] = append(pairs[op.Pair], op)
		}
	}
	return pairs, nil
}

// intervals says when each operation on one pair may have taken effect. A commit of unknown outcome
// may do so at any later time. If its value was read, that tells its revision.
func intervals(operations []*operation) []porcupine.Operation {
	const afterAll, never = math.MaxInt64 - 1, math.MaxInt64
	revisions := map[optional]optional{}
	for _, op := range operations {
		if op.Kind == read && op.Value.present {
			revisions[op.Value] = op.Revision
		}
	}
	history := []porcupine.Operation{{Input: &operation{Kind: end}, Call: afterAll, Return: afterAll}}
	lanes := map[[2]int]int{}
	for _, op := range operations {
		client := [2]int{op.process, op.Client}
		if lanes[client] == 0 {
			lanes[client] = len(lanes) + 1
		}
		interval := porcupine.Operation{ClientId: lanes[client], Input: op, Call: op.Began, Return: op.Ended}
		if op.Outcome == unknown {
			if len(op.Writes) == 0 {
				continue
			}
			interval.Return = never
			for _, each := range op.Writes {
				if revision, wasRead := revisions[each.Value]; wasRead {
					op.Revision = revision
				}
			}
		}
		history = append(history, interval)
	}
	return history
}
