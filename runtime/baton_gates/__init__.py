"""What a package must prove. Each gate is a program that ships in the runtime, and fails by its exit status."""
