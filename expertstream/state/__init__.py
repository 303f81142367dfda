"""What sequences remember: counted pages, recurrent slots, snapshots, and prefixes on disk."""
