// Checks, with Porcupine, that the histories of `geminga perf metadata --shared` are linearizable.
// They must be all the runs that there have been on one store, from one machine.
//
// It exits with 0 if they are, with 1 if they are not or the search took too long, and with 2 if
// they cannot be read.
package main

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/anishathalye/porcupine"
)

func main() {
	limit := flag.Duration("limit", time.Minute, "how long the search may take for one pair of keys")
	pictures := flag.String("pictures", "", "a directory for a page that shows the first violation")
	flag.Parse()
	pairs, err := load(flag.Args())
	if err == nil && len(pairs) == 0 {
		err = fmt.Errorf("the history is empty")
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(2)
	}
	count := 0
	// One at a time, since the search's memory grows with the square of a pair's operations.
	for _, pair := range slices.Sorted(maps.Keys(pairs)) {
		history := intervals(pairs[pair])
		switch porcupine.CheckOperationsTimeout(model, history, *limit) {
		case porcupine.Ok:
			count += len(pairs[pair])
			continue
		case porcupine.Illegal:
			fmt.Fprintf(os.Stderr, "pair %d is not linearizable\n", pair)
			if *pictures != "" {
				draw(history, *limit, filepath.Join(*pictures, fmt.Sprintf("pair%d.html", pair)))
			}
		default:
			fmt.Fprintf(os.Stderr, "pair %d has no verdict after %s\n", pair, *limit)
		}
		os.Exit(1)
	}
	fmt.Printf("%d operations on %d pairs of keys are linearizable\n", count, len(pairs))
}

func draw(history []porcupine.Operation, limit time.Duration, path string) {
	_, found := porcupine.CheckOperationsVerbose(model, history, limit)
	if err := porcupine.VisualizePath(model, found, path); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return
	}
	fmt.Fprintf(os.Stderr, "%s shows how far an order can be found\n", path)
}
